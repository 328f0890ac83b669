"""Tables, figures and the HTML page. It reads the store, and never trains."""
