-- tp.train: the training loop and its options.
local arguments = require "taper.internal.arguments"
local checkpoint = require "taper.train.checkpoint"
local fit = require "taper.train.fit"

local train = { checkpoint_header = checkpoint.header }

---@class taper.train.Options
---@field model taper.nn.Module
---@field data taper.Loader or any object whose `next` method gives a batch: inputs, then targets
---@field optimizer taper.optim.Optimizer
---@field steps integer
---@field loss? fun(output: taper.Tensor, ...): taper.Tensor gets the rest of the batch too; nn.cross_entropy by default
---@field objective? fun(model: table, ...): taper.Tensor instead of `loss`: from the model and a batch to the loss
---@field precision? string|table a name such as "bf16" or "hif8", or a recipe; "fp32" by default.
---"nvfp4+bf16@0.9" switches at that share of the steps
---@field clip? number the most that the gradients' joint norm may be
---@field balance_loss? number the weight of the balancing loss of each nn.Experts, which the logged loss leaves out
---@field router_z_loss? number likewise of its z loss
---@field bias_rate? number how far each step moves the bias of an nn.Experts that has `balance_bias`
---@field accumulate? integer batches in a step
---@field count? fun(...): number|taper.Tensor how many targets of a batch the loss averages over, if it masks any
---@field shard? "optimizer"|"weights" this and the next are as in tp.dist.parallel
---@field gradient_dtype? "float32"|"bfloat16"
---@field compile? table options of tp.compile for the step
---@field validation? taper.Loader measured every `eval_every` steps and at the end
---@field eval_every? integer
---@field eval_batches? integer the most batches of `validation` to measure
---@field sample? fun(model: table, step: integer): string called every `sample_every` steps and at the end
---@field sample_every? integer
---@field monitor? boolean gathers each layer's statistics every `monitor_every` steps and at the end
---@field monitor_every? integer `eval_every` by default
---@field allow_divergence? boolean a run that diverges ends with `diverged` in its result, not with an error
---@field anomaly? boolean stops at the first op that gives inf or NaN, and names it; slow
---@field log? string the path of a JSON Lines file
---@field log_every? integer steps between its lines; 1 by default
---@field tensorboard? string a folder for event files
---@field on_record? fun(record: taper.train.Record) called for each step, a few steps late on a GPU
---@field quiet? boolean prints nothing
---@field out? string a folder for the checkpoint, which is saved at the end, and before a signal ends the run
---@field save_every? integer
---@field save_at_end? boolean with false, only a run that is cut short leaves a checkpoint
---@field resume? string a folder whose checkpoint to go on from
---@field allow_changes? boolean resumes even with other data, another precision or an edited file
---@field sources? table<string, string> paths of Lua files by role, such as {model = "net.lua"}, that a resume checks
---@field stop_at? integer ends early at this step, as an interruption would
---@field notes? table stored as JSON in the checkpoint, and on the log's first line

---@class taper.train.Result
---@field step integer the last one
---@field history {step: integer, loss: number}[]
---@field validation {step: integer, loss: number}[]
---@field val_loss? number the latest
---@field skipped integer
---@field step_ms? number the median
---@field peak_bytes integer
---@field monitor? table[] the latest statistics
---@field recipe? taper.amp.Recipe that of the last step, with what it has learned
---@field diverged? string why the run was given up
---@field write_error? string why the log or TensorBoard lacks some records

---Trains a model. Each step is one compiled function that never waits for the host, and a step whose loss or gradient
---is not finite changes nothing. Under mpirun or srun the ranks share the work. Ctrl-C, SIGTERM, SIGHUP and a closed
---pipe take effect after the step, once the checkpoint is saved.
---@param options taper.train.Options
---@return taper.train.Result
function train.fit(options) return fit(options) end

return arguments.strict(train)
