"""What a store on many machines adds: DBOS's queue of threads to drive (`queue`), and who has whose files (`homes`)."""
