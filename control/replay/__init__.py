"""What learners learn from: transitions, and the frames behind them."""
