"""A tool that is given as a JSON schema and a handler."""

import inspect
from collections.abc import Callable
from typing import Any

from jsonschema.exceptions import SchemaError, best_match
from jsonschema.validators import validator_for
from referencing import Registry
from referencing.exceptions import Unresolvable

from rollgrad.data.chat_template import Schema
from rollgrad.data.template_options import complete_schema
from rollgrad.errors import ToolArgumentError, UserError, first_line
from rollgrad.usercode.loading import copied


class SchemaTool:
    """Its handler takes the arguments as keywords, or is `f(name, arguments)`."""

    def __init__(self, schema: Schema, handler: Callable[..., Any], key: str) -> None:
        self.function, self.schema = handler, complete_schema(schema)
        self.name, parameters = self.schema["function"]["name"], self.schema["function"]["parameters"]
        try:
            (kind := validator_for(parameters)).check_schema(parameters)
        except (SchemaError, TypeError) as error:
            raise UserError(f"{key}: the parameters of {self.name} are no JSON schema: {first_line(error)}.") from None
        self._validator = kind(parameters, registry=Registry())  # an empty one, or it would fetch a `$ref`'s URL
        signature, declared = inspect.signature(handler), parameters["properties"]
        self._dispatches = list(signature.parameters) == ["name", "arguments"] and "arguments" not in declared
        try:
            signature.bind(**self._keywords(dict.fromkeys(declared)))
        except TypeError as error:
            raise UserError(
                f"{key}: the handler of {self.name} does not fit its schema ({error}). Give it the schema's properties "
                "as keywords, or write it as handler(name, arguments)."
            ) from None

    def checked(self, arguments: dict[str, Any]) -> dict[str, Any]:
        try:
            error = best_match(self._validator.iter_errors(arguments))
        except Unresolvable as missing:
            raise UserError(
                f"environment.tools: the schema of {self.name} lacks {missing.ref}. Put it in $defs."
            ) from None
        if error:
            place = f"argument {'.'.join(map(str, error.absolute_path))}: " * bool(error.absolute_path)
            raise ToolArgumentError(place + error.message[:300])
        return self._keywords(arguments)

    def _keywords(self, arguments: dict[str, Any]) -> dict[str, Any]:
        return {"name": self.name, "arguments": copied(arguments)} if self._dispatches else copied(arguments)
