from vsa_pipelines.cli import run_program

run_program()
