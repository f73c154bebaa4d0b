from tests.design.conftest import run, write

__all__ = ["run", "write"]
