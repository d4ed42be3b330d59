"""The limit on the counts that users give."""

INT32_MAX = 2**31 - 1
