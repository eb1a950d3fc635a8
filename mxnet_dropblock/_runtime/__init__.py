"""Loads the C++ library, tells it which thread and worker it runs in, and checks arguments."""
