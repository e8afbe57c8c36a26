"""One streaming parser for each syntax of tool calls.

A call starts once its name and the opening of its arguments have been read. Text that goes wrong before that
point is content. After it, the call has been sent and cannot be taken back, so whatever follows goes into its
arguments, even if they are then not valid JSON.
"""
