"""What a device implements, and how its plugin is found."""
