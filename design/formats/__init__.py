"""Other people's formats: placement delivery arrays in, graphs and hypergraphs out."""
