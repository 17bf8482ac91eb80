"""The Environment service, and a source of episodes for each objective."""
