"""A shortcut through Dynamo's guards on a model that has not changed since they last passed."""
