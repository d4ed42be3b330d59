"""Each library's layout of episodes. A reader yields them a few at a time."""
