"""One public function for each command, which the command line only hands its flags to.

Each function reads from the top as an outline: open the output, open the input, run the job, and
return a summary. The output comes first so that even a refusal of the flags reaches a program that
is waiting at the other end of a pipe.
"""
