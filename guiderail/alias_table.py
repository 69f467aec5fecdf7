"""Where the names of each released module are now. All paths are under `guiderail`.

A value lists the modules to look in, and `OLD=MODULE.NEW` for each name that has changed.
"""

MOVED = {
    "cluster.applications": "cluster.manifests.applications",
    "cluster.apply": "cluster.client.apply",
    "cluster.cache_commands": "cluster.commands.cache",
    "cluster.cache_warming": "cluster.commands.cache_warming",
    "cluster.changeover": "cluster.client.changeover",
    "cluster.cli": "cluster.commands.cli",
    "cluster.config": "cluster.config.cluster_config",
    "cluster.config_file": "cluster.config.yaml_file",
    "cluster.controller_hook": "cluster.manifests.controller_hook",
    "cluster.dashboard": "cluster.client.dashboard",
    "cluster.failures": "cluster.client.failures",
    "cluster.launcher": "cluster.local.launcher",
    "cluster.local_state": "cluster.client.local_state",
    "cluster.node": "cluster.local.node",
    "cluster.node_process": "cluster.local.node_process",
    "cluster.ports": "cluster.local.ports",
    "cluster.preflight": (
        "cluster.client.preflight check_on_cluster=alias_forms.check_on_cluster "
        "check_models=alias_forms.check_models check_sources=alias_forms.check_sources"
    ),
    "cluster.private_redis": "cluster.local.private_redis",
    "cluster.processes": "cluster.local.processes",
    "cluster.ray_service": "cluster.manifests.kubernetes.ray_service",
    "cluster.render": "cluster.commands.render",
    "cluster.replay": "cluster.commands.replay",
    "cluster.rollout": "cluster.client.rollout",
    "cluster.serve_config": "cluster.manifests.serve_config",
    "cluster.status": "cluster.client.status",
    "cluster.weights": "cluster.client.weights",
    "deployments.engine.arguments": "deployments.engine.config.vllm_arguments",
    "deployments.engine.bounded_matcher": "deployments.engine.core.bounded_matcher",
    "deployments.engine.checkpoint_checks": "deployments.engine.config.checkpoint_checks",
    "deployments.engine.core_process": "deployments.engine.core.process",
    "deployments.engine.grammar_backend": "deployments.engine.core.grammar_backend",
    "deployments.engine.images": "deployments.engine.image_slots",
    "deployments.engine.placement": "deployments.engine.config.placement",
    "deployments.engine.pulse": (
        "deployments.engine.ticker Pulse=deployments.engine.ticker.Ticker"
    ),
    "deployments.engine.sampling": (
        "deployments.engine.sampling_rules deployments.engine.core.grammar_order"
    ),
    "deployments.engine.scheduler": "deployments.engine.core.scheduler",
    "deployments.engine.speculation.config": (
        "deployments.engine.speculation.selection speculative_config=alias_forms.speculative_config"
    ),
    "deployments.engine.speculation.grammar_drafts": "deployments.engine.core.grammar_drafts",
    "deployments.grammar_client": "deployments.grammar_service.client",
    "deployments.grammar_service": "deployments.grammar_service.deployment",
    "deployments.metrics": "start_at_zero=alias_forms.start_at_zero",
    "deployments.engine.vllm_request": "engine_input=alias_forms.engine_input",
    "deployments.ingress.api": "deployments.ingress.http",
    "deployments.ingress.api.app": (
        "deployments.ingress.http.app deployments.ingress.http.bodies "
        "create_app=alias_forms.create_app"
    ),
    "deployments.ingress.api.bodies": (
        "deployments.ingress.http.bodies limits Light=alias_forms.T "
        "decode_body=alias_forms.decode_body decode_sized_body=alias_forms.decode_sized_body"
    ),
    "deployments.ingress.api.gate": "deployments.ingress.http.gate",
    "deployments.ingress.api.keys": "deployments.ingress.http.keys",
    "deployments.ingress.api.openapi": "deployments.ingress.http.openapi",
    "deployments.ingress.api.reply": "deployments.ingress.http.reply",
    "deployments.ingress.api.response_store": "deployments.ingress.http.response_store",
    "deployments.ingress.api.sealing": "deployments.ingress.http.bodies",
    "deployments.ingress.api.stored_responses": (
        "deployments.ingress.http.stored_responses StoredResponses=alias_forms.StoredResponses"
    ),
    "deployments.ingress.api.token_replies": "deployments.ingress.http.token_replies",
    "deployments.ingress.arms": "deployments.ingress.routing.arms",
    "deployments.ingress.child": "deployments.preprocessor.child_process",
    "deployments.ingress.choice": "deployments.ingress.streams.choice",
    "deployments.ingress.dialects": "parsers.dialects",
    "deployments.ingress.dialects.answer_format": "parsers.dialects.answer_format",
    "deployments.ingress.dialects.anthropic": "parsers.dialects.anthropic",
    "deployments.ingress.dialects.anthropic.decoder": (
        "parsers.dialects.anthropic.decoder ContentBlock=alias_forms.ContentBlock"
    ),
    "deployments.ingress.dialects.anthropic.encoder": "parsers.dialects.anthropic.encoder",
    "deployments.ingress.dialects.blocks": "parsers.dialects.blocks",
    "deployments.ingress.dialects.chat": "parsers.dialects.chat",
    "deployments.ingress.dialects.chat.decoder": (
        "parsers.dialects.chat.decoder parsers.dialects.parts ChatPart=alias_forms.ChatPart"
    ),
    "deployments.ingress.dialects.chat.encoder": "parsers.dialects.chat.encoder",
    "deployments.ingress.dialects.chat.fold": "parsers.dialects.chat.fold",
    "deployments.ingress.dialects.chunks": "parsers.dialects.chunks",
    "deployments.ingress.dialects.completions": "parsers.dialects.completions",
    "deployments.ingress.dialects.encoding": "parsers.dialects.encoding",
    "deployments.ingress.dialects.error_shapes": "parsers.dialects.error_shapes",
    "deployments.ingress.dialects.fields": "parsers.dialects.fields",
    "deployments.ingress.dialects.images": "parsers.dialects.images",
    "deployments.ingress.dialects.json_text": "parsers.dialects.client_json",
    "deployments.ingress.dialects.models": "parsers.dialects.models",
    "deployments.ingress.dialects.packed_reasoning": "parsers.dialects.packed_reasoning",
    "deployments.ingress.dialects.responses": "parsers.dialects.responses",
    "deployments.ingress.dialects.responses.custom_input": "parsers.dialects.custom_input",
    "deployments.ingress.dialects.responses.decoder": "parsers.dialects.responses.decoder",
    "deployments.ingress.dialects.responses.encoder": "parsers.dialects.responses.encoder",
    "deployments.ingress.dialects.responses.items": "parsers.dialects.responses.items",
    "deployments.ingress.dialects.responses.toolbox": "parsers.dialects.responses.toolbox",
    "deployments.ingress.dialects.thinking": "parsers.dialects.thinking",
    "deployments.ingress.dialects.tokenizing": "parsers.dialects.tokenizing",
    "deployments.ingress.dialects.tools": "parsers.dialects.tools",
    "deployments.ingress.dialects.turn": "parsers.dialects.assembly",
    "deployments.ingress.fit": (
        "deployments.ingress.streams.misfit_check "
        "FitCheck=deployments.ingress.streams.misfit_check.MisfitCheck"
    ),
    "deployments.ingress.generation": "parsers.dialects.generation deployments.ingress.contract",
    "deployments.ingress.leg": "deployments.ingress.routing.turn_state",
    "deployments.ingress.pools": (
        "deployments.ingress.routing.pools "
        "parcel=deployments.ingress.routing.pools.sendable "
        "Parcel=deployments.ingress.routing.pools.Sendable"
    ),
    "deployments.ingress.run": "deployments.ingress.streams.run",
    "deployments.ingress.sampling": "parsers.dialects.sampling_fields",
    "deployments.ingress.stop_strings": "deployments.ingress.streams.stop_strings",
    "deployments.ingress.turn": "deployments.ingress.streams.turn",
    "deployments.preparation": "deployments.preprocessor.preparation",
    "deployments.preprocessor": "deployments.preprocessor.deployment",
    "deployments.replica_order": "order_replicas=alias_forms.order_replicas",
    "deployments.replica_router": "deployments.ingress.routing.replica_router",
    "parsers.chat_template": (
        "parsers.checkpoint.chat_template declared_tools=alias_forms.declared_tools"
    ),
    "parsers.checkpoint": "parsers.checkpoint.files",
    "parsers.json_text": "parsers.model_json",
    "parsers.schema.answer_rules": "xgrammar_misreads=alias_forms.xgrammar_misreads",
    "parsers.schema.counted_strings": "counted_string=alias_forms.counted_string",
    "parsers.schema.json_rules": "STRING_CHARACTER=parsers.schema.json_strings.STRING_CHARACTER",
    "parsers.schema.members": "MAX_TRACKED_REQUIRED=parsers.schema.key_order.MAX_TRACKED_REQUIRED",
    "parsers.tokenizer_files": "parsers.checkpoint.tokenizer_files",
    "parsers.turn": "parsers.turn_grammar",
    "parsers.vocabulary": "parsers.checkpoint.vocabulary",
}
