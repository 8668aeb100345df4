"""The run folder: what is done and for which inputs, atomic files, ranks and progress."""
