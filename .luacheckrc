-- Redis runs Lua 5.1, with these globals of its own.
std = 'lua51'
read_globals = { 'cjson', 'redis', 'struct' }
max_line_length = 120
