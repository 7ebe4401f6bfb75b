"""What a store on many machines adds: a queue of threads to drive, and which machine has each thread's files."""
