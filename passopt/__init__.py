"""passopt: a learned LLVM pass order for each function. The names in `__all__` are its whole public surface."""

__version__ = "0.1.0"
__all__ = ["FunctionResult", "Options", "PassoptError", "Result", "optimise_file", "optimise_module"]

TYPE_CHECKING = False  # `passopt cc` loads this file for every compile, so it imports nothing, not even typing
if TYPE_CHECKING:
    from passopt.api import FunctionResult, Options, PassoptError, Result, optimise_file, optimise_module
else:

    def __getattr__(name: str) -> object:
        if name not in __all__:
            raise AttributeError(f"module 'passopt' has no attribute {name!r}")
        from passopt import api

        return getattr(api, name)
