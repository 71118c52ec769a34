"""Where and when a kernel runs, and on whose memory."""
