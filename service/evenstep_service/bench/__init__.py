"""What `evenstep bench` measures. Each part returns JSON values, with its raw samples."""
