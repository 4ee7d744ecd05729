"""What to write in place of PyTorch's names. See `ag.tools.hints`."""

MODE = "the mode is the graph's: pass training=False to ag.Graph or ag.compile, and read x.graph.training"

MODULE = {
    "train eval": MODE,
    "to cuda cpu double float half": "everything runs on the CPU, and layers take dtype= when they are built",
    "register_buffer": "assign self.name = nn.Buffer(array)",
    "register_parameter add_module": "assign it to an attribute",
    "register_forward_pre_hook register_full_backward_hook": "use register_forward_hook, and read a node's .grad",
    "requires_grad_": "call freeze() or unfreeze()",
    "apply children named_children": "loop over modules() or named_modules(), or call map_parameters(fn)",
}

PARAM = {"data numpy": "read .value, and write with replace_value(array) or update(fn)"}

OPTIMIZER = {
    "param_groups": "settings are attributes, such as optimizer.lr, and nn.optim.Combined makes groups"
}

NN = {
    "ParameterList ParameterDict": "use a plain list or dict",
    "functional": "operators are in ag, and losses in nn",
    "pytorch": "write `import nn.pytorch`, which imports torch",
    "utils": "to clip gradients, pass clip_grad_norm= to the optimizer. Recurrent layers take lengths=",
}

OPTIM = {
    "SparseAdam": "use Adam, which updates only the rows of an embedding that a batch has used",
    "lr_scheduler": "pass a schedule as the setting: Adam(model, lr=nn.optim.schedules.cosine(1e-3, steps))",
}

INIT = {
    "uniform_ normal_ constant_ zeros_ xavier_uniform_ xavier_normal_ kaiming_uniform_ kaiming_normal_": (
        "initializers return arrays: param.replace_value(nn.init.xavier_uniform(param.shape))"
    )
}
