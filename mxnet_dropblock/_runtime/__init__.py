"""The library, the process that it runs in, and checks of arguments."""
