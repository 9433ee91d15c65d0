"""Everything that patches a model. Each patch lasts for one call, so between calls it is an ordinary model."""
