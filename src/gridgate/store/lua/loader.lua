-- The last part of the function library that store/library.py links. The parts before it fill MODULES with one
-- function for each Lua file, under a name such as `lib.jobs`.
-- luacheck: read globals LIBRARY_NAME MODULES, globals require

local loaded_modules, loading_modules = {}, {}

-- Modules run on first use, because Lua's standard library is not available while Redis loads the library.
require = function(name)
  if loaded_modules[name] then return loaded_modules[name] end
  if not MODULES[name] then error('there is no module ' .. name, 2) end
  if loading_modules[name] then error('circular require of module ' .. name, 2) end
  loading_modules[name] = true
  local succeeded, result = pcall(MODULES[name])
  loading_modules[name] = nil
  if not succeeded then error(result, 0) end
  loaded_modules[name] = result
  return result
end

local function run_read(_, argv) return require('lib.entry_points').run_read(argv) end
local function run_write(_, argv) return require('lib.entry_points').run_write(argv) end

-- Returns the zero-based indexes of the requests, a JSON list, that the caller's ACL denies. It needs no right itself.
local function find_denied(_, argv)
  local indexes = {}
  for index, request in ipairs(cjson.decode(argv[1])) do
    if not redis.acl_check_cmd(unpack(request)) then indexes[#indexes + 1] = index - 1 end
  end
  return indexes
end

redis.register_function({
  function_name = LIBRARY_NAME .. '_find_denied', callback = find_denied, flags = { 'no-writes' },
})

-- One function for each base class in store/commands/base.py.
redis.register_function({ function_name = LIBRARY_NAME .. '_read', callback = run_read, flags = { 'no-writes' } })
redis.register_function({ function_name = LIBRARY_NAME .. '_write', callback = run_write, flags = { 'allow-oom' } })
redis.register_function({ function_name = LIBRARY_NAME .. '_enqueue', callback = run_write, flags = {} })
