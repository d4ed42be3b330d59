"""What runs in Python, outside compiled code."""
