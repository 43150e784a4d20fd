redis: gridgate serve redis
control: celery -A gridgate.tasks.control worker -n control@%h --without-gossip --without-mingle
beat: celery -A gridgate.tasks.control beat
node: celery -A gridgate.tasks.node worker -n node@%h --without-gossip --without-mingle
flower: gridgate serve flower
web: python -m gridgate.web
