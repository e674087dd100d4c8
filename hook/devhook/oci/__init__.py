"""What OCI runtimes tell a hook, as typed records, and what devhook puts into their specs."""
