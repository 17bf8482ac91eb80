"""The checks that an object passes before it stands in for the baseline. None knows of a particular pass."""
