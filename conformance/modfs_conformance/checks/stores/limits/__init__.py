"""Large files, long listings and long names."""
