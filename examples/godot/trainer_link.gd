# Speaks Godot RL Agents' protocol in Godot 3, so that this example needs no add-on.
# A game of your own has the plugin's Sync node in this place.
extends Node

var options = {"port": 11008, "env_seed": 1, "action_repeat": 8}
var peer = StreamPeerTCP.new()
var agents
var owed_reply = ""
var frames_to_wait = 0


func _ready():
	for word in OS.get_cmdline_args():
		var parts = word.trim_prefix("--").split("=")
		if parts.size() == 2 and parts[0] in options:
			options[parts[0]] = int(parts[1])
	seed(options.env_seed)
	agents = get_tree().get_nodes_in_group("AGENT")
	peer.connect_to_host("127.0.0.1", options.port)
	while peer.get_status() == StreamPeerTCP.STATUS_CONNECTING:
		OS.delay_msec(1)
	peer.set_no_delay(true)


func _physics_process(_delta):
	frames_to_wait -= 1
	if frames_to_wait > 0:
		return
	frames_to_wait = options.action_repeat
	if owed_reply:
		send(report(owed_reply))
	owed_reply = ""
	while not owed_reply:
		var message = receive()
		match message.type:
			"env_info":
				send({
					"type": "env_info",
					"n_agents": agents.size(),
					"observation_space": ask_each("get_obs_space"),
					"action_space": ask_each("get_action_space"),
				})
			"reset":
				for agent in agents:
					agent.needs_reset = true
				owed_reply = "reset"
			"action":
				for index in agents.size():
					agents[index].set_action(message.action[index])
				owed_reply = "step"
			"close":
				set_physics_process(false)
				get_tree().quit()
				return


func report(type):
	var reply = {"type": type, "obs": ask_each("get_obs"), "info": ask_each("get_info")}
	if type == "step":
		reply.reward = ask_each("get_reward")
		reply.done = ask_each("get_done")
	ask_each("zero_reward")
	ask_each("set_done_false")
	return reply


func ask_each(method):
	var answers = []
	for agent in agents:
		answers.append(agent.call(method))
	return answers


func send(message):
	peer.put_utf8_string(to_json(message))


func receive():
	# This waits for the trainer, and gives 0 once the trainer is gone.
	var size = peer.get_u32() if peer.is_connected_to_host() else 0
	if not peer.is_connected_to_host():
		return {"type": "close"}
	return parse_json(peer.get_utf8_string(size))
