"""Lightning callbacks: early stopping, weight averaging, learning rate schedules, checkpoints and progress."""
