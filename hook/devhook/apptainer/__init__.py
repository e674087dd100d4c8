"""All that devhook knows of Apptainer: its command line, and how to meet a container that it has built."""
