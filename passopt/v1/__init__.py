"""Finds stubs that a user generates from the .proto files. protoc puts them in `passopt/v1`, which we would hide."""

import os
import sys

__path__ = [os.path.abspath(os.path.join(folder, "passopt", "v1")) for folder in sys.path]
