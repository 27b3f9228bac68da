-- Runs the operation. It returns its answer, or nil and an answer that is packed already.

local answer, packed_answer = operations[ARGV[1]](unpack(decode(ARGV[3])))
save_scopes()
save()
return packed_answer or pack(answer)
