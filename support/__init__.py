"""What the scripts stand on. It is private: the public names are in the scripts' `__all__`."""
