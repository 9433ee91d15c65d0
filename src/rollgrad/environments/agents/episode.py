"""One episode of an agent, from the call of its function to a trajectory for each branch."""

from asyncio import CancelledError
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from itertools import count

from rollgrad.environments.agents.agent import Agent
from rollgrad.environments.agents.conversation import Node
from rollgrad.environments.agents.exchange import Answer, ChatRequest, RequestError, wrong_key
from rollgrad.environments.agents.session import Session
from rollgrad.environments.attempts import Attempts, Unscored
from rollgrad.environments.environment import checked_reward
from rollgrad.environments.setup import EpisodeSetup
from rollgrad.environments.transcript import Policy, Transcript
from rollgrad.records import Episode, Message, Prompt, Trajectory
from rollgrad.usercode.calls import Call
from rollgrad.usercode.deadline import TimedOut
from rollgrad.usercode.seeding import seed_number
from rollgrad.usercode.tasks import AwaitableFuture, Tasks


class AgentEpisode:
    def __init__(
        self,
        agent: Agent,
        tasks: Tasks,
        setup: EpisodeSetup,
        policy: Policy,
        prompt: Prompt,
        group: int,
        seed: tuple[int, ...],
        member: int,
    ) -> None:
        """`seed` is the group's. `member` is this one's index in the group."""
        self._agent, self._tasks, self._setup, self._policy, self._prompt = agent, tasks, setup, policy, prompt
        self._group, self._seed, self._member = group, seed, member
        self.attempts = Attempts(setup.settings)
        self._final: Node | None = None  # the last reply that the agent got

    async def run(self) -> list[Trajectory]:
        """Plays it to its end. A retry starts over, and the samples of the attempt that failed are dropped."""
        reward, returned = None, False
        with suppress(Unscored):
            for attempt in count():
                session = Session(self._setup, self._policy, self._prompt, (*self._seed, 1 + self._member, 1 + attempt))
                try:
                    result = await self._play(session)
                except TimedOut:
                    self.attempts.timed_out = True
                    break
                except (Exception, SystemExit, CancelledError) as error:
                    if self._is_cut_off(session, error):
                        break
                    described = self._agent.failure(error, self._prompt, self._final)
                    await self.attempts.after_failure(error, attempt, described)
                else:
                    reward, returned = checked_reward(result, f"{self._agent.where}, row {self._prompt.row}"), True
                    break
        return list(self._trajectories(session, reward, returned))

    def _is_cut_off(self, session: Session, error: BaseException) -> bool:
        """Whether a limit has ended it, which is no failure. `openai`'s helpers raise on a truncated reply."""
        if self._final is None:
            return False
        is_truncated = self._final.reply.finish == "length"
        return session.is_at_limit or (is_truncated and type(error).__name__ == "LengthFinishReasonError")

    async def _play(self, session: Session) -> object:
        """Calls the agent. Requests that it has left behind are still answered, so that no sample is lost."""
        answering: list[Future[Answer | RequestError]] = []
        is_over = False

        async def answer(request: ChatRequest) -> Answer | RequestError:
            self._agent.ignored |= dict.fromkeys(request.ignored)
            try:
                return wrong_key() if is_over else await session.answer(request)
            except RequestError as error:
                return error

        def handle(request: ChatRequest) -> Future[Answer | RequestError]:
            answering.append(future := self._tasks.spawn(answer(request)))
            return future

        try:
            with self._agent.endpoint.key_for(handle) as key:
                play = partial(self._agent.play, key, self._prompt, seed_number(self._seed))
                return await Call(play, None, self._setup.settings.timeout)
        finally:
            is_over, self._final = True, session.delivered[-1] if session.delivered else None
            for future in answering:
                if not future.done():
                    await AwaitableFuture(future)

    def _trajectories(self, session: Session, reward: float | None, returned: bool) -> Iterator[Trajectory]:
        nodes, attempts, final = session.conversation.nodes, self.attempts, self._final
        branches = list(session.conversation.branches(final)) or [([], Transcript())]
        is_whole = returned and not session.is_at_limit and not (final and final.reply.finish == "length")
        for number, (path, transcript) in enumerate(branches):
            # Rewards read the first, which ends where the agent stopped listening.
            heard = path if number else final.path if final else []
            episode = Episode(
                path[0].asked if path else self._prompt.content,
                [message for node in heard for message in _recorded(node)] or [{"role": "assistant", "content": ""}],
                len(nodes),
                reward,
                attempts.timed_out,
                sum(len(node.message.get("tool_calls", ())) for node in nodes) + session.unreadable_calls,
                session.unreadable_calls,
                done=returned,
                failed=attempts.failure is not None,
                retries=attempts.retries,
            )
            yield transcript.trajectory(
                self._group,
                tuple(path[0].asked_ids) if path else self._prompt.ids,
                finish="stop" if is_whole else "length",
                policy_version=self._policy.version,
                episode=episode,
                episode_id=self._member if len(branches) > 1 else None,
            )


def _recorded(node: Node) -> list[Message]:
    """The reply as it was sampled, as in any episode, after the messages that its request added."""
    calls = {"tool_calls": node.message["tool_calls"]} if "tool_calls" in node.message else {}
    return [*(node.asked if node.parent else ()), {"role": "assistant", "content": node.text, **calls}]
