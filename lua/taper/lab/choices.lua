-- Multiple-choice questions in HellaSwag's and ARC's shapes, worded and scored as EleutherAI's lm-evaluation-harness
-- does with no examples: the model's answer is the choice that it finds likeliest after the context.
local file = require "taper.io.file"
local json = require "taper.io.json"
local nn = require "taper.nn"
local objects = require "taper.data.objects"
local tp = require "taper.tensor"
local utf8 = require "taper.internal.utf8"

local choices = {}

local IGNORED = -100
local ROW_MULTIPLE = 16 -- so that few shapes occur

---@class taper.lab.Question
---@field context string
---@field choices string[]
---@field answer integer from 1

-- ---- Reading ----

local function are_strings(list)
  if not json.is_array(list) then return false end
  for _, entry in ipairs(list) do
    if type(entry) ~= "string" then return false end
  end
  return true
end

---Without the markers that HellaSwag's WikiHow texts have.
local function cleaned(text)
  return (text:match("^%s*(.*%S)") or ""):gsub(" %[title%]", ". "):gsub("%[[^\n]-%]", ""):gsub("  ", " ")
end

local function from_hellaswag(record)
  local context, ending = record.ctx, record.ctx_b
  if type(record.ctx_a) == "string" and type(ending) == "string" then
    context = record.ctx_a .. " " .. ending:sub(1, 1):upper() .. ending:sub(2):lower()
  end
  if type(context) ~= "string" or not are_strings(record.endings) then return nil end
  if type(record.activity_label) == "string" then context = record.activity_label .. ": " .. context end
  local question = { context = cleaned(context), choices = {}, answer = (tonumber(record.label) or -1) + 1 }
  for i, text in ipairs(record.endings) do
    question.choices[i] = cleaned(text)
  end
  return question
end

---ARC's own files have a list of choices inside the question, and the hub's have two lists beside it.
local function from_arc(record)
  local stem, given, question = record.question, record.choices, { choices = {} }
  if type(stem) == "table" and json.is_array(stem.choices) then
    given = { text = json.array({}), label = {} }
    for i, choice in ipairs(stem.choices) do
      if type(choice) ~= "table" then return nil end
      given.text[i], given.label[i] = choice.text or false, choice.label
    end
    stem = stem.stem
  end
  if type(stem) ~= "string" or type(given) ~= "table" or not are_strings(given.text) then return nil end
  for i, text in ipairs(given.text) do
    local label = type(given.label) == "table" and given.label[i]
    question.choices[i] = text
    if label and tostring(label) == tostring(record.answerKey) then question.answer = i end
  end
  question.context = ("Question: %s\nAnswer:"):format(stem)
  return question
end

---The questions in a file of JSON Lines.
---@param path string
---@param encoding? string
---@return taper.lab.Question[]
function choices.read(path, encoding)
  local questions = {}
  objects.each(path, encoding, function(record, place)
    local question = from_hellaswag(record) or from_arc(record)
    if not question then
      file.refuse(path, "record %d has neither HellaSwag's ctx, endings and label, nor ARC's question, choices and "
        .. "answerKey", place)
    elseif not question.choices[question.answer or 0] then
      file.refuse(path, "record %d names none of its choices as the answer; a test split may have no labels", place)
    end
    questions[#questions + 1] = question
  end)
  if not questions[1] then file.refuse(path, "there is no question in it") end
  return questions
end

-- ---- Scoring ----

local function encode(subject, text)
  if subject.tokenizer then return subject.tokenizer:encode(text) end
  return tp.frombytes(text, "uint8", { #text }, { device = "cpu" }):totable()
end

---The inputs and targets for one choice. A text beyond the model's context loses its start.
local function row_of(subject, context, choice)
  local trimmed = context:match("^.*%S") or ""
  local ids, whole = encode(subject, trimmed), encode(subject, context .. " " .. choice)
  local count = #whole - #ids
  table.move(whole, #ids + 1, #whole, #ids + 1, ids)
  local inputs, targets = {}, {}
  for at = math.max(1, #ids - subject.context), #ids - 1 do
    inputs[#inputs + 1], targets[#targets + 1] = ids[at], at >= #ids - count and ids[at + 1] or IGNORED
  end
  return inputs, targets
end

---The log-probability of each of a question's choices.
local function likelihoods(subject, question)
  local inputs, targets, length = {}, {}, 1
  for i, choice in ipairs(question.choices) do
    inputs[i], targets[i] = row_of(subject, question.context, choice)
    length = math.max(length, #inputs[i])
  end
  local padded = math.min(math.ceil(length / ROW_MULTIPLE) * ROW_MULTIPLE, subject.context)
  for i = 1, #inputs do
    for at = #inputs[i] + 1, subject.parts.read and subject.context or padded do -- a user's model may need all of it
      inputs[i][at], targets[i][at] = 0, IGNORED
    end
  end
  local logits = subject.model(tp.tensor(inputs, { dtype = "int64" }))
  return nn.cross_entropy(logits, tp.tensor(targets, { dtype = "int64" }), { reduction = "none" })
    :sum(2):neg():totable()
end

local function best(scores, weigh)
  local found = 1
  for i = 2, #scores do
    if scores[i] / weigh(i) > scores[found] / weigh(found) then found = i end
  end
  return found
end

local function with_error(right, count)
  local share = right / count
  return share, count > 1 and math.sqrt(share * (1 - share) / (count - 1)) or nil
end

---@class taper.lab.Accuracy
---@field accuracy number the share of right answers
---@field accuracy_error? number its standard error
---@field normalized number the same with each log-probability divided by the characters of its choice
---@field normalized_error? number

---@param subject taper.lab.Subject
---@param questions taper.lab.Question[]
---@param on_question fun()
---@return taper.lab.Accuracy
function choices.score(subject, questions, on_question)
  local plain, by_length, found = 0, 0, {}
  for _, question in ipairs(questions) do
    local scores = tp.scope(tp.no_grad, likelihoods, subject, question)
    local function characters(i) return math.max(1, utf8.length(question.choices[i])) end
    plain = plain + (best(scores, function() return 1 end) == question.answer and 1 or 0)
    by_length = by_length + (best(scores, characters) == question.answer and 1 or 0)
    on_question()
  end
  found.accuracy, found.accuracy_error = with_error(plain, #questions)
  found.normalized, found.normalized_error = with_error(by_length, #questions)
  return found
end

return choices
