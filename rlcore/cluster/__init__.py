"""WorkerGroup on Ray and on torchrun."""
