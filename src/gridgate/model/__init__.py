"""Jobs, tasks, states, verdicts and templates, and their validation.

`Job.from_xml` is a constructor of `Job`, so the parser that it calls is here too: `xml_reader`, with `xml_attributes`
and `xml_document`. The parser returns plain data and does not import `job`. Reading that file is the only I/O here.
"""
