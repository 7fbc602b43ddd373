-- Quantities, tables and paragraphs as text for a terminal.
local utf8 = require "taper.internal.utf8"

local text = {}

local PREFIXES = { "", "k", "M", "G", "T" }

---Three significant digits, without an exponent.
---@param value number
---@return string
function text.figure(value)
  local decimals = value > 0 and 2 - math.floor(math.log10(value * 1.0005)) or 0
  return ("%." .. math.max(0, math.min(decimals, 4)) .. "f"):format(value)
end

---@param seconds number
---@return string
function text.time(seconds)
  if seconds >= 1 then return text.figure(seconds) .. " s" end
  return seconds >= 1e-3 and text.figure(seconds * 1e3) .. " ms" or text.figure(seconds * 1e6) .. " us"
end

---@param bytes number
---@return string
function text.bytes(bytes)
  if bytes < 1024 then return ("%d B"):format(bytes) end
  local power = math.min(math.floor(math.log(bytes, 2) / 10), 4)
  return text.figure(bytes / 1024 ^ power) .. " " .. ({ "KiB", "MiB", "GiB", "TiB" })[power]
end

---@param count number
---@return string
function text.flops(count)
  local power = math.min(math.floor(math.log10(count) / 3), 4)
  return text.figure(count / 1000 ^ power) .. " " .. PREFIXES[power + 1] .. "FLOP"
end

---A count such as "1.2M".
---@param count number
---@return string
function text.short(count)
  local power = math.max(0, math.min(math.floor(math.log10(count) / 3), 4))
  count = count / 1000 ^ power
  return (count < 100 and power > 0 and "%.1f%s" or "%.0f%s"):format(count, PREFIXES[power + 1])
end

---A duration as "2:05" or "1:02:05".
---@param seconds number
---@return string
function text.clock(seconds)
  local minutes = math.floor(seconds / 60)
  if minutes < 60 then return ("%d:%02d"):format(minutes, seconds % 60) end
  return ("%d:%02d:%02d"):format(minutes / 60, minutes % 60, seconds % 60)
end

---"1 kernel", "2 kernels".
---@param count integer
---@param noun string
---@return string
function text.count(count, noun) return ("%d %s%s"):format(count, noun, count == 1 and "" or "s") end

---Rows of cells in aligned columns. `alignment` has an "l" or an "r" for each.
---@param alignment string
---@param rows any[][]
---@return string
function text.grid(alignment, rows)
  local widths, lines = {}, {}
  for _, row in ipairs(rows) do
    for i, cell in ipairs(row) do
      widths[i] = math.max(widths[i] or 0, utf8.width(utf8.printable(tostring(cell))))
    end
  end
  for r, row in ipairs(rows) do
    local cells = {}
    for i, cell in ipairs(row) do
      cell = utf8.printable(tostring(cell))
      local padding = (" "):rep(widths[i] - utf8.width(cell))
      cells[i] = alignment:sub(i, i) == "r" and padding .. cell or cell .. padding
    end
    lines[r] = table.concat(cells, "  "):gsub(" +$", "")
  end
  return table.concat(lines, "\n")
end

---Words in as many columns as fit in `width`, read downwards.
---@param words string[]
---@param width integer
---@return string
function text.columns(words, width)
  local longest, rows = 0, {}
  for _, word in ipairs(words) do
    longest = math.max(longest, #word)
  end
  local height = math.ceil(#words / math.max(1, math.floor(width / (longest + 2))))
  for i, word in ipairs(words) do
    local r = (i - 1) % height + 1
    rows[r] = rows[r] or {}
    table.insert(rows[r], word)
  end
  return text.grid("", rows)
end

---A paragraph broken into lines of at most `width`, each after `indent`.
---@param paragraph string
---@param width integer
---@param indent string
---@return string
function text.wrap(paragraph, width, indent)
  local lines = {}
  for word in paragraph:gmatch("%S+") do
    if #lines > 0 and #lines[#lines] + 1 + #word <= width then
      lines[#lines] = lines[#lines] .. " " .. word
    else
      lines[#lines + 1] = indent .. word
    end
  end
  return table.concat(lines, "\n")
end

return text
