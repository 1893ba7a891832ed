"""What a trace remembers: the ops that wrote a NaN or inf, where they ran, and the models."""
