"""What is learned or given about the world, and a learner beside each part that learns."""
