"""What can be proved about a function: ranges, regions, dependences and memory safety."""
