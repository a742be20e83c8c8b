from glassbox.cli import app

app(prog_name="glassbox")
