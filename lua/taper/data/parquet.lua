-- A column of strings from a Parquet file, through DuckDB's C library, which is opened when first needed.
-- No query holds text of the user's: the file is named by its descriptor and the column by its number. So DuckDB
-- cannot take a name for SQL, a glob or an address.
local ffi = require "ffi"
local core = require "taper.internal.core"
local file = require "taper.io.file"
local fs = require "taper.io.fs"
local utf8 = require "taper.internal.utf8"

ffi.cdef [[
typedef struct { uint64_t opaque[6]; } tp_duckdb_result;
typedef union {
  struct { uint32_t length; char prefix[4]; const char *bytes; } far;
  struct { uint32_t length; char bytes[12]; } near;
} tp_duckdb_string;
const char *duckdb_library_version(void);
int duckdb_create_config(void **config);
int duckdb_set_config(void *config, const char *name, const char *value);
void duckdb_destroy_config(void **config);
int duckdb_open_ext(const char *path, void **database, void *config, char **error);
void duckdb_close(void **database);
int duckdb_connect(void *database, void **connection);
void duckdb_disconnect(void **connection);
int duckdb_prepare(void *connection, const char *query, void **statement);
const char *duckdb_prepare_error(void *statement);
void duckdb_destroy_prepare(void **statement);
int duckdb_execute_prepared_streaming(void *statement, tp_duckdb_result *result);
const char *duckdb_result_error(tp_duckdb_result *result);
void duckdb_destroy_result(tp_duckdb_result *result);
void *duckdb_fetch_chunk(tp_duckdb_result result);
uint64_t duckdb_data_chunk_get_size(void *chunk);
void *duckdb_data_chunk_get_vector(void *chunk, uint64_t column);
void duckdb_destroy_data_chunk(void **chunk);
tp_duckdb_string *duckdb_vector_get_data(void *vector);
uint64_t *duckdb_vector_get_validity(void *vector);
bool duckdb_validity_row_is_valid(uint64_t *validity, uint64_t row);
int tp_descriptor_of(void *stream) asm("fileno");
]]

local parquet = {}

local ADVICE = "run `make parquet` in Taper's checkout, or install conda-forge's libduckdb in the active conda "
  .. "environment, or put libduckdb.so from duckdb.org on the library path"
-- One thread reads one page at a time. Nothing is downloaded, and nothing spills to the disk.
local SETTINGS = {
  threads = "1", autoinstall_known_extensions = "false", autoload_known_extensions = "false", temp_directory = "",
}

---@type table<string, any>
local duckdb

---The file of DuckDB's library, which this opens; or nil and how to get it.
---@return string?, string?
function parquet.library()
  local own = file.split(assert(package.searchpath("libtaper", package.cpath))) .. "../deps/duckdb"
  local name = "libduckdb.so"
  for _, prefix in ipairs({ own, os.getenv("CONDA_PREFIX") }) do
    if name == "libduckdb.so" and fs.kind(prefix .. "/lib/" .. name) then name = prefix .. "/lib/" .. name end
  end
  local found = core.C.tp_library_file(name)
  if found == nil then return nil, ADVICE .. "; it was " .. ffi.string(core.C.tp_last_error()) end
  duckdb = duckdb or ffi.load(ffi.string(found))
  return ffi.string(found)
end

local function handle() return ffi.new("void *[1]") end

local function connected(fn)
  local config, database, connection = handle(), handle(), handle()
  return core.finally(function()
    duckdb.duckdb_disconnect(connection)
    duckdb.duckdb_close(database)
    duckdb.duckdb_destroy_config(config)
  end, function()
    local ok = duckdb.duckdb_create_config(config) == 0
    for name, value in pairs(SETTINGS) do
      ok = ok and duckdb.duckdb_set_config(config[0], name, value) == 0
    end
    ok = ok and duckdb.duckdb_open_ext(nil, database, config[0], nil) == 0
    if not ok or duckdb.duckdb_connect(database[0], connection) ~= 0 then
      core.raise("cannot start DuckDB %s", ffi.string(duckdb.duckdb_library_version()))
    end
    return fn(connection[0])
  end)
end

local function each_string(chunk, visit)
  local vector = duckdb.duckdb_data_chunk_get_vector(chunk, 0)
  local strings, validity = duckdb.duckdb_vector_get_data(vector), duckdb.duckdb_vector_get_validity(vector)
  for row = 0, tonumber(duckdb.duckdb_data_chunk_get_size(chunk)) - 1 do
    local near, far = strings[row].near, strings[row].far
    local is_valid = duckdb.duckdb_validity_row_is_valid(validity, row)
    visit(is_valid and ffi.string(near.length <= 12 and near.bytes or far.bytes, near.length) or nil)
  end
end

---Streams a query of one string column to `visit`, with nil for a null. Gives DuckDB's message if it fails.
local function query(connection, sql, visit)
  local statement, result, chunk = handle(), ffi.new("tp_duckdb_result"), handle()
  return core.finally(function()
    duckdb.duckdb_destroy_data_chunk(chunk)
    duckdb.duckdb_destroy_result(result)
    duckdb.duckdb_destroy_prepare(statement)
  end, function()
    if duckdb.duckdb_prepare(connection, sql, statement) ~= 0 then
      return ffi.string(duckdb.duckdb_prepare_error(statement[0]))
    end
    local more = duckdb.duckdb_execute_prepared_streaming(statement[0], result) == 0
    while more do
      chunk[0] = duckdb.duckdb_fetch_chunk(result)
      more = chunk[0] ~= nil
      if more then each_string(chunk[0], visit) end
      duckdb.duckdb_destroy_data_chunk(chunk)
    end
    local why = duckdb.duckdb_result_error(result)
    return why ~= nil and ffi.string(why) or nil
  end)
end

local function read_column(connection, alias, path, field, visit)
  local source, columns, listing = ("read_parquet('%s')"):format(alias), {}, ""
  local function run(sql, each)
    local why = query(connection, sql, each)
    if not why then return end
    why = why:match("[^\n]*"):gsub("^[%w ]+ Error: ", ""):gsub(" ?['\"]?" .. alias .. "['\"]?", "")
    file.refuse(path, "it is damaged, or not Parquet: %s%s", file.printable(why), listing)
  end

  local number, kind, rows, done = nil, nil, 0, 0
  run(("SELECT column_type || chr(0) || column_name FROM (DESCRIBE FROM %s)"):format(source), function(column)
    local type, name = column:match("^(%Z*)%z(.*)")
    columns[#columns + 1] = ("%s (%s)"):format(name, type == "VARCHAR" and "string" or file.printable(type:lower(), 30))
    if name == field then number, kind = #columns, type end
  end)
  listing = "; its columns are " .. table.concat(columns, ", ")
  if kind ~= "VARCHAR" and kind ~= "BLOB" then
    file.refuse(path, 'it has no column of strings named "%s"%s; set the field to the one with text', field, listing)
  end
  run("SELECT count(*)::VARCHAR FROM " .. source, function(count) rows = assert(tonumber(count)) end)
  run("SET streaming_buffer_size = '1kB'", error) -- it does not count long strings, and by default holds 60,000 rows
  run(("SELECT #%d FROM %s"):format(number, source), function(text)
    done = done + 1
    if kind == "BLOB" and text and select(2, utf8.repair(text)) then
      file.refuse(path, 'row %d of the column "%s" is not UTF-8 text%s', done, field, listing)
    end
    visit(text, done / rows)
  end)
  if done ~= rows then file.refuse(path, "it is damaged: %d of its %d rows can be read%s", done, rows, listing) end
  return listing
end

---Whether a file is Parquet, by its name or its first bytes.
---@param path string
---@return boolean
function parquet.is(path)
  if fs.kind(path) ~= "file" then return false end -- looking into a pipe would use up its start
  return path:lower():find("%.parquet$") ~= nil or fs.read(path, 5) == "PAR1\21" -- then comes a page's header
end

---Calls `visit(text, share of the rows done)` for each row in order, with nil for a null.
---@param path string
---@param field string
---@param visit fun(text: string?, share: number)
---@return string columns the end of a message that lists them
function parquet.each(path, field, visit)
  file.reading(path, file.refuse_impostor)
  if not duckdb then
    local found, advice = parquet.library()
    if not found then file.refuse(path, "reading Parquet needs DuckDB's library: %s", advice) end
  end
  local opened = fs.open(path)
  local alias = "/proc/self/fd/" .. ffi.C.tp_descriptor_of(opened)
  local function read(connection) return read_column(connection, alias, path, field, visit) end
  return core.finally(function() opened:close() end, connected, read)
end

return parquet
