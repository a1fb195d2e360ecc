"""Our operators for loops, which tracers keep whole, and the capture of torch.nn's recurrent layers."""
