"""Writing a checkpoint: by one process, by ranks or by hosts, now or in the background."""
