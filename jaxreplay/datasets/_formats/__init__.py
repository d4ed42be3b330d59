"""Reads each library's layout of episodes. A reader yields them a few at a time.

`detect` chooses the reader. There are two families:

- A table has one row a step, with episodes end to end. `table` and `table_*` read it.
- Minari, LeRobot, RLDS, robomimic and d3rlpy 2 store each episode apart. Each has a module of its
  name, and some share `separate_episodes` and `outcomes`.
"""
