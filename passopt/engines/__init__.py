"""The two LLVMs that passopt can drive. They are loaded in worker processes only."""
