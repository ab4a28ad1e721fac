"""Training methods: the stages that recipes list."""
