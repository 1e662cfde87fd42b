# A paddle that earns 1 for catching a ball, which falls at a slant and bounces off the walls.
# Its members are those of an AIController of Godot RL Agents.
extends Node2D

const FALL_SPEED = 0.5
const PADDLE_SPEED = 1.5
const REACH = 0.15
const PIXELS = 110

var done = false
var needs_reset = true
var reward = 0.0

var ball = Vector2()  # x runs from -1 to 1, and y from 0 down to 1
var drift = 0.0
var paddle = 0.0
var steering = 0.0
var caught = false


func _ready():
	add_to_group("AGENT")


func _physics_process(delta):
	if needs_reset:
		needs_reset = false
		ball = Vector2(rand_range(-1, 1), 0)
		drift = rand_range(-0.3, 0.3)
		paddle = 0.0
		return
	paddle = clamp(paddle + steering * PADDLE_SPEED * delta, -1, 1)
	ball += Vector2(drift, FALL_SPEED) * delta
	if abs(ball.x) > 1:
		drift = -sign(ball.x) * abs(drift)
	if ball.y >= 1:
		caught = abs(ball.x - paddle) < REACH
		reward += float(caught)
		done = true
		needs_reset = true
	update()


func _draw():
	draw_circle(Vector2(ball.x, 2 * ball.y) * PIXELS, 6, Color.orange)
	draw_line(Vector2(paddle - REACH, 2) * PIXELS, Vector2(paddle + REACH, 2) * PIXELS, Color.white, 4)


func get_obs_space():
	return {"obs": {"size": [4], "space": "box"}}


func get_action_space():
	return {"steer": {"size": 1, "action_type": "continuous"}}


func get_obs():
	return {"obs": [ball.x - paddle, ball.y, drift, paddle]}


func get_info():
	return {"is_success": caught} if done else {}


func set_action(action):
	steering = action["steer"][0]


func get_reward():
	return reward


func zero_reward():
	reward = 0.0


func get_done():
	return done


func set_done_false():
	done = false


func set_heuristic(_name):
	pass
