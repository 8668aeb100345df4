"""Domain adaptation: the second paper's methods and others on one loop, selected without target labels."""
