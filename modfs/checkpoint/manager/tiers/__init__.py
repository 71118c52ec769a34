"""A run in two tiers: a local disk on which steps commit, and the bucket to which they go."""
