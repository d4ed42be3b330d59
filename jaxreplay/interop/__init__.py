"""Adapters to other libraries: `flashbax` and `gymnasium`. Import the one that you need."""
